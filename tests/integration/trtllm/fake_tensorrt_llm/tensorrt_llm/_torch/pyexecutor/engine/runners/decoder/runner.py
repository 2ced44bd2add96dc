from tensorrt_llm import LAYOUT
from tensorrt_llm._torch.pyexecutor.engine.runners.decoder.graphs import GraphLister

if LAYOUT == "decoder_runner":

    class DecoderRunner(GraphLister):
        pass
