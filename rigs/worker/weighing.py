"""Loaded into real vLLM's worker, by --worker-extension-cls."""


class Scales:
    def weights_bytes(self):
        tensors = self.model_runner.model.parameters()
        return str(sum(tensor.numel() * tensor.element_size() for tensor in tensors))
