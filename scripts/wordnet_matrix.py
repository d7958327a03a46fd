"""Saves the word counts of WordNet's glosses, one row for each. Usage: WORDNET_FOLDER OUT.npz"""

import sys
from pathlib import Path

import scipy.sparse
from sklearn.feature_extraction.text import CountVectorizer

folder, out = sys.argv[1:]
lines = (
    line for part in ("noun", "verb", "adj", "adv") for line in Path(folder, f"data.{part}").read_text().splitlines()
)
glosses = [line.partition("|")[2] for line in lines if not line.startswith(" ")]  # the licence is indented
scipy.sparse.save_npz(out, CountVectorizer().fit_transform(glosses))
