"""What describes a model, apart from its weights."""
