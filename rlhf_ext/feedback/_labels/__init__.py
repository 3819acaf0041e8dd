"""Labels: reading them from files, storing them, and computing win rates and agreement."""

from rlhf_ext.feedback._labels._comparisons import KINDS, Comparison, Label, comparisons_of
from rlhf_ext.feedback._labels._database import NEWEST, check_whole, person_of, version_of
from rlhf_ext.feedback._labels._export import export
from rlhf_ext.feedback._labels._files import read_labels
from rlhf_ext.feedback._labels._store import STORE_FILE, Answer, Mark, Query, Store
from rlhf_ext.feedback._labels._tally import Counts, Progress
from rlhf_ext.feedback._labels._votes import agreement, interval, wins
