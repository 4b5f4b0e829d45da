"""The tools that no boot needs: rehearse and its simulated AWS, the checks before a launch, doctor, fleet and more."""
