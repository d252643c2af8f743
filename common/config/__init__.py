"""Settings, and the folders and addresses that follow from them."""
