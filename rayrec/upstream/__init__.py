"""What rayrec knows of OneFlow, PaddleRec and MindSpore: their jobs and their file formats."""
