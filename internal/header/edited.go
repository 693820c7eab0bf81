package header

// Edited marks a message that an operator corrected. Its value is the ID that the original had
// among the dead letters, a full stop, and a digest of the correction. It is outside the
// "millpond-" names so that handlers see it, and retries and parking keep it.
const Edited = "x-millpond-edited"
