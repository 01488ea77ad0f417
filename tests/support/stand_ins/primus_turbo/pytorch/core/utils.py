def is_gfx942():
    return False
