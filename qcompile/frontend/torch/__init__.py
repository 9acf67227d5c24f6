"""Traces a PyTorch model, and freezes the traced network into the IR.

Both run real Python under a `watcher`, which sees each call to PyTorch.

- `trace` has the `recorder` write runs of the model as fx graphs, joins them by `merging`, and
  holds the resulting `network` against the model in `trace_check`.
- `freezer` follows the network's `dataflow`, hands each call through `conversion` to one of the
  `converters`, and holds the resulting graph against the network in `graph_check`.
"""
