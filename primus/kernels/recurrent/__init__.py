"""The operations that mix tokens in a hybrid model's recurrent layers, each within the documents of a packed sample."""
