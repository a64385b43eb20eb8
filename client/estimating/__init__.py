"""From differences to gradients, of weights and of inputs; and finding how large a probe should be."""
