"""Every call of Writer, Replay and Variable, beside a multiprocessing queue or Reverb."""
