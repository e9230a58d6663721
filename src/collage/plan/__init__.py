"""The shared vocabulary: targets, candidates, costs and plans. Imports no engine."""
