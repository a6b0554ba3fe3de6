"""What a run keeps in its folder, and how it resumes from there."""
