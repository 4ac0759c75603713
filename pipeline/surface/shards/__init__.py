"""Shards: small online LS-SVMs that correct the lattice where a survey has been added."""
