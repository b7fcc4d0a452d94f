// A kernel that mnnjax/_regions/codegen has written.
//
// Defines  BODY  its statements

kernel void generated(PARAMETERS) { BODY }
