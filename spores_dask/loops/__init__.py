"""`iterate`: a step that is planned once, and whose state stays where the next step needs it."""
