// Looks 4-bit codes up in a table of levels, as mnnjax/_ops/quant/levels.py has them.
//
// Defines  LEVELS  the 16 levels, as a list

#define LEVEL_TABLE ((float16)(LEVELS))

// The levels of a vector of fields, by their low four bits. It selects among constants, since a GPU's constant
// memory would serve the lanes one after another.
#define LEVEL_BY_BIT(bit, low, high, fields) (((fields) & (bit)) != 0 ? (high) : (low))
#define LEVEL_OF_2(type, fields, table) LEVEL_BY_BIT(1, (type)((table).lo), (type)((table).hi), fields)
#define LEVEL_OF_4(type, fields, table) LEVEL_BY_BIT(2, LEVEL_OF_2(type, fields, (table).lo), LEVEL_OF_2(type, fields, (table).hi), fields)
#define LEVEL_OF_8(type, fields, table) LEVEL_BY_BIT(4, LEVEL_OF_4(type, fields, (table).lo), LEVEL_OF_4(type, fields, (table).hi), fields)
#define SELECT_LEVELS(type, fields) \
  LEVEL_BY_BIT(8, LEVEL_OF_8(type, fields, LEVEL_TABLE.lo), LEVEL_OF_8(type, fields, LEVEL_TABLE.hi), fields)

// A kernel that looks up many keeps them in local memory, where each has a bank of its own. A barrier must follow.
#define FILL_LEVELS(table) \
  for (uint field = get_local_id(0); field < 16; field += get_local_size(0)) table[field] = SELECT_LEVELS(float, field)
// Takes the offsets in bytes of four levels.
#define LEVEL_AT(table, offset) (*(local const float*)((local const char*)(table) + (offset)))
#define LEVELS_AT(table, offsets) \
  (float4)(LEVEL_AT(table, (offsets).x), LEVEL_AT(table, (offsets).y), LEVEL_AT(table, (offsets).z), LEVEL_AT(table, (offsets).w))
