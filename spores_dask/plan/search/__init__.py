"""Finds equal forms of a program, by equality saturation over K-relations."""
