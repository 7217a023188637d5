"""From token ids to sampled tokens: pages, scheduler, decoder and the loop that drives them. Internal."""
