"""The experiments of Alam, Ott and Timofeyev, arXiv:2505.24099."""
