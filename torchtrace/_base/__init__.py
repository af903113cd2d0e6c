"""What every other part needs: the extension, the exceptions, the limits and the switches."""
