"""What the names and metadata in a file say about the model that it holds."""
