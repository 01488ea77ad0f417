# A bigram model, replicated on every rank.
