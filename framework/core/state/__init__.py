"""All that the core knows, and the indexes over it. Nothing here decides anything."""
