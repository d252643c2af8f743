"""Docker's JSON, to and from the model. Nothing here does I/O."""
