"""The back ends, each of which runs models behind the Model interface."""
