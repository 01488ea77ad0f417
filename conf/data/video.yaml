# Your own clips or images: data.path is a manifest, or a folder with a .txt caption beside each.
kind: video
