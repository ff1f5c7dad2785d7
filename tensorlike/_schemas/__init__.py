"""What is behind `Schema`: its contents, validation, coercion, examples, inference and files."""
