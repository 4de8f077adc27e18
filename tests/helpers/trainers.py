"""The gradients that transformers' trainers hand to their optimizer."""

import transformers


class Gradients(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, *unused, model, **others):
        self.found = {name: x.grad.clone() for name, x in model.named_parameters()}
