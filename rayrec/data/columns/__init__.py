"""Reading an Arrow column as numbers, lists or times, whatever type the file gave it."""
