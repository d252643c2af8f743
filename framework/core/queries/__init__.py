"""All that is read of the core. A query changes nothing, and returns only values of the model."""
