"""Models in the form that transformers saves, from the Hugging Face hub or a folder. No code of theirs is ever run."""
