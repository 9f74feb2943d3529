"""The Python calls. Heavy modules are imported on use, so that `import rayrec` is quick and scoring needs no Ray."""
