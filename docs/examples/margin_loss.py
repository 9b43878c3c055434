from torch.nn import functional


def compute_loss(scores, labels):
    """Map logits [B, classes] and class indices [B] to one loss per sample, [B]."""
    return functional.multi_margin_loss(scores, labels, reduction="none")
