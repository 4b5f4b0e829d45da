"""What no boot needs: rehearse and its simulated AWS, doctor, policy and drift."""
