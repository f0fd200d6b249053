"""How booked devices were used."""
