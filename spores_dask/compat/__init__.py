"""Every private name of another library that we use, and every patch. Look here when a release breaks something."""
