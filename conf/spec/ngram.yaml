# Copies what followed the sequence's last tokens when they came before.
name: ngram
