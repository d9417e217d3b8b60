"""Drawings of scene graphs, the HTML gallery, the evaluation report and the web demo."""
