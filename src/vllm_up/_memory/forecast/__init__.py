"""What a model will take, from its files, against what the machine has."""
