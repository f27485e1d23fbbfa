"""Update rules and differential equations as users type them, and the flow that a rule follows."""
