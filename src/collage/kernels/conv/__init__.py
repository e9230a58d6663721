"""Convolutions of any rank, by Winograd's minimal filtering."""
