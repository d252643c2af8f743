"""Who is who: the cluster's certificate authority, and what it issues."""
