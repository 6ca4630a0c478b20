"""What only some families compute: MobileBERT, XLNet, relative distances, long sequences."""
