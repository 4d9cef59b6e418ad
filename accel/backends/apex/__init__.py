"""The Apex strategy. Its modules import Apex, so only the apex backend imports them."""
