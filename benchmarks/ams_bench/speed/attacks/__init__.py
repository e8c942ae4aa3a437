"""Our evaluation beside stock AutoAttack and the strongest cheap rival."""
