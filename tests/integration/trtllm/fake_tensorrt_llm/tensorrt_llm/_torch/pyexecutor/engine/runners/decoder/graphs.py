"""The CUDA graph shapes of a schedule."""

from tensorrt_llm import LAYOUT


class GraphLister:
    def __init__(self, cuda_graph_runner, max_draft_len):
        self.cuda_graph_runner, self.max_draft_len = cuda_graph_runner, max_draft_len

    def _get_graphs_to_capture(self, cuda_graph_batch_sizes):
        mapping = self.cuda_graph_runner.dynamic_draft_len_mapping
        if not mapping:
            return [(size, self.max_draft_len) for size in cuda_graph_batch_sizes]
        return sorted({*mapping.items(), (max(cuda_graph_batch_sizes), self.max_draft_len)})


if LAYOUT == "decoder_graphs":

    class DecoderCudaGraphs(GraphLister):
        pass
