"""Model families."""


class Family:
    name: str
    objective = "next_token"
