"""Pure rewrites: graph to graph, and graph to stages."""
