"""The session task: predicting a session's next item."""
