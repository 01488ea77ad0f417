# Your own text: data.path is a file, folder or glob.
kind: text
