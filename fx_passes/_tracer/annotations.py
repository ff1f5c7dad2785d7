def example_from_annotations(subject):
    return {}
