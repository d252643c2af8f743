"""The elastic pool: which machines to buy for the queue, and when to give them back."""
