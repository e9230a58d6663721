"""Backends, and what a plug-in needs to write one."""

from collage.backends.backend import Backend, EngineBackend
from collage.graph.graph import Node, Value
from collage.graph.region import Region
from collage.plan.target import Setting

__all__ = ["Backend", "EngineBackend", "Node", "Region", "Setting", "Value"]
