"""Back ends: what runs a model, behind the Model interface."""
